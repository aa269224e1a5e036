"""The built-in operators. Each folder is a family of `--op`, and each module here is shared by the families."""
