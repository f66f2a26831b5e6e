"""The evolved stages lowered to one flat program, and the compiled code that runs it."""
