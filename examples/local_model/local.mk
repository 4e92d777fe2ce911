.PHONY: demo-local measure-local trials-local serve-local

LOCAL := $(VENV)/local-model

demo-local: $(LOCAL)
	@$(BIN)/python examples/local_model/demo.py $(if $(PAYLOAD),"$(PAYLOAD)")

measure-local: $(LOCAL)
	@$(BIN)/python examples/local_model/measure.py $(ARGS)

trials-local: $(LOCAL)
	@$(BIN)/python examples/local_model/trials.py $(ARGS)

serve-local: $(LOCAL)
	@$(BIN)/python examples/local_model/server.py $(ARGS)

$(LOCAL): | $(INSTALLED)
	@echo "Installing llama-cpp-python. It is compiled here, which needs a C++ compiler and takes some minutes."
	@$(call install,gguf huggingface-hub 'llama-cpp-python[server]>=0.3.38')
	@touch $@
