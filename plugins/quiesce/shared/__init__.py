"""Code that several plugins run, since they must do a thing alike and may not import each other."""
