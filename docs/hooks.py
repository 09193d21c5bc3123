"""MkDocs hooks that add the README, CONTRIBUTING.md and the example scripts to the site.

The pages link to those files as they lie in the repository, so the links are adjusted too.
"""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parent.parent


def on_files(files: Files, config: Any) -> None:
    for name, page in {"README.md": "index.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}.items():
        text = (ROOT / name).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    for script in sorted(ROOT.glob("examples/*.py")):
        text = f"# {script.name}\n\n```python\n{script.read_text('utf-8')}```\n"
        page, hidden = f"{script.stem}.md", InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, page, content=text, inclusion=hidden))


def on_page_markdown(markdown: str, **_: Any) -> str:
    markdown = re.sub(r"\]\(\.\./examples/(\w+)\.py\)", r"](\1.md)", markdown)
    return markdown.replace("](../CONTRIBUTING.md", "](CONTRIBUTING.md")
