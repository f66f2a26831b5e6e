"""Built-in data sets, one module each, reached through `_target_` in conf/task."""
