"""The handlers and calls that a build is made of."""

COMPILE, DEMONSTRATE = "compiler.compile", "compiler.demonstrate"
PERFORM, PROBE = "compiler:perform", "compiler:probe"
