"""Turns mounted tools, whatever their names and schemas, into what models and programs can use."""

from quiesce import provide
from quiesce.contracts.tools import Catalogue, Schemas

from ._offers import Offers
from ._validation import JsonSchemas


@provide
def catalogue() -> Catalogue:
    return Offers()


@provide
def schemas() -> Schemas:
    return JsonSchemas()
