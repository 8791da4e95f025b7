PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

# Every name>=version among the dependencies and the extras of pyproject.toml, as name==version.
LOWER_BOUNDS = $(shell sed -n '/^dependencies/,/^\[project.scripts/p' pyproject.toml | grep -oE '[a-z-]+>=[0-9.]+' | tr '>' '=')
CORE_TESTS = \
	planning/test_floors.py planning/test_planning.py pruner/test_engine.py pruner/test_loop_changes.py \
	pruner/test_resume.py runtime/test_devices.py runtime/test_limits.py scoring/test_hooks.py scoring/test_scores.py \
	surgery/test_loading.py surgery/test_surgery.py layers/test_recurrent.py
# A few for each extra, and those of DDP and FSDP2, which use private parts of torch.
EXTRA_TESTS = \
	runtime/test_distributed.py \
	integrations/test_onnx.py \
	reporting/test_plots.py::test_the_report_of_a_loop \
	reporting/test_plots.py::test_widths_removals_and_history_follow_the_events \
	cli/test_cli.py::test_a_dense_model_that_guesses_is_said \
	cli/test_cli.py::test_published_models_on_a_folder \
	integrations/test_lightning.py::test_the_best_checkpoint_is_the_best_that_meets_the_target \
	integrations/test_lightning.py::test_early_stopping_starts_at_the_target \
	integrations/test_lightning.py::test_the_average_is_that_of_the_units_that_stay \
	integrations/huggingface/test_folders.py::test_both_kinds_of_folder_load \
	integrations/huggingface/test_adapters.py::test_adapters_keep_their_rank_merge_and_load \
	integrations/huggingface/test_trainer_restarts.py::test_a_checkpoint_that_a_later_callback_asks_for_resumes \
	integrations/huggingface/test_trainer_restarts.py::test_fit_config_under_bf16 \
	integrations/huggingface/test_trainer_restarts.py::test_accumulation_leaves_the_weight_of_distillation_alone \
	integrations/test_ultralytics.py::test_an_epoch_that_pruned_and_met_a_nan_is_repeated_from_the_last_checkpoint \
	integrations/test_ultralytics.py::test_pruning_reaches_the_processes_of_the_launcher

.PHONY: demo test test-quick test-oldest lint docs

demo: $(VENV)/.recipes
	$(BIN)/prunekit run --model resnet20 --data digits --keep latency=0.6 --blocks --out runs/demo --overwrite

test: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

test-quick: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 $(CORE_TESTS:%=tests/%)

# It needs Python 3.10 or 3.11, which the oldest releases have wheels for.
test-oldest:
	$(PYTHON) -m venv $(VENV)-oldest
	printf '%s\n' $(LOWER_BOUNDS) > $(VENV)-oldest/bounds.txt
	$(VENV)-oldest/bin/python -m pip install --no-compile --editable '.[test]' --constraint $(VENV)-oldest/bounds.txt
	OMP_NUM_THREADS=1 $(VENV)-oldest/bin/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile \
		$(CORE_TESTS:%=tests/%) $(EXTRA_TESTS:%=tests/%)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[$*]'
	touch $@
