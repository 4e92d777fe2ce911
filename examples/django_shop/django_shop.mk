.PHONY: django-shop

django-shop: export PYTHONPATH = $(abspath $(VENV))/contrib/django
django-shop: $(READY)
	@$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --upgrade --target $(PYTHONPATH) contrib/django
	@$(BIN)/python examples/django_shop/run.py $(ARGS)
