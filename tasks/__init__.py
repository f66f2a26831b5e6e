"""The built-in tasks. Each module has a function `load`, which its file in conf/task names as `_target_`."""
