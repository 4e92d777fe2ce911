"""Work that runs as code and not in a model: composed programs, compiled skills, and the audit that finds more."""
