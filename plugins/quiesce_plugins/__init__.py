"""The bundled plugins, in groups by what they are for. Each module or package in a group is one plugin.

They use only the API that any plugin has, and reach each other only through the mount table.
"""
