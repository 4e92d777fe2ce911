"""What a model gets to read, and what is kept from it: search, skills, memory, documents, result handles and
compaction.
"""
