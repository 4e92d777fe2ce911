"""The handlers and calls that a build is made of."""

COMPILE = "compiler.compile"
DEMONSTRATE = "compiler.demonstrate"
PERFORM = "compiler:perform"
PROBE = "compiler:probe"
