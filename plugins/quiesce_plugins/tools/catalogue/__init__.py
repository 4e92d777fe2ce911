"""Turns mounted tools, whatever their names and schemas, into what models and programs can use."""

from quiesce import provide
from quiesce.contracts.tools import Catalogue, Lenience, Schemas

from ._lenience import SchemaLenience
from ._offers import Offers
from ._validation import JsonSchemas


@provide
def catalogue() -> Catalogue:
    return Offers()


@provide
def lenience() -> Lenience:
    return SchemaLenience()


@provide
def schemas() -> Schemas:
    return JsonSchemas()
