"""The contenders of `dali-pipes bench`."""
