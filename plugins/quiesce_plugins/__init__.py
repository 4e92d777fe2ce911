"""The bundled plugins. They use only the API that any plugin has."""
