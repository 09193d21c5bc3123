"""What the package exports, and how it is documented."""

import inspect
import re

import pytest

import dali_pipes as dp
from dali_pipes import transforms as T

PUBLIC = {name: getattr(dp, name) for name in [*dp.__all__, "DataModule"] if name != "transforms"}
PUBLIC |= {f"T.{name}": getattr(T, name) for name in T.__all__}
#: Classes that users get or catch, and never construct.
RESULTS = (Exception, dp.Profile, dp.Explanation, dp.Audit)
#: The protocols through which the package itself uses a class.
INTERNAL = re.compile(r"_|to_ops|branches")


def callables():
    for name, value in PUBLIC.items():
        if not (inspect.isclass(value) and issubclass(value, RESULTS)):
            yield name, value
        for method, function in vars(value).items() if inspect.isclass(value) else ():
            if inspect.isfunction(function) and not INTERNAL.match(method) and name != "DataModule":
                yield f"{name}.{method}", function


@pytest.mark.parametrize(
    ("name", "function"), list(callables()), ids=lambda x: x if isinstance(x, str) else ""
)
def test_every_argument_is_documented(name, function):
    text = inspect.getdoc(function)
    arguments = text.partition("Args:\n")[2].partition("\n\n")[0]
    documented = re.findall(r"^    \**(\w+): ", arguments, re.M)
    assert documented == [name for name in inspect.signature(function).parameters if name != "self"]


def test_every_error_is_exported(tmp_path):
    names = {kind.__name__ for kind in dp.DaliPipesError.__subclasses__()}
    assert names - {"UsersCodeError"} <= set(dp.__all__)  # which is caught by the user's own class
    with pytest.raises(dp.StoreError):
        dp.Store(tmp_path)
