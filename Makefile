.PHONY: demo check test lint bench scale soak fuzz release release-check

demo: ## Start a local cluster, install Kerf, and run pods on simulated GPUs
	demo/tour

check: lint ## Run the lints and every test that needs no cluster
	RUST_TEST_THREADS=3 cargo test --locked --workspace --no-fail-fast -- --skip e2e::

test: lint ## Run the lints and every test
	RUST_TEST_THREADS=3 cargo test --locked --workspace --no-fail-fast

lint:
	cargo fmt --check
	cargo clippy --locked --workspace --all-targets --features kerf-benchmarks/all-binaries -- --deny warnings
	cargo clippy --locked --package kerf-limiter --profile preload -- --deny warnings
	tests/lint

bench: ## Run the benchmarks of docs/performance.md
	benchmarks/run

scale: ## Replay the production trace in the directory TRACE
	benchmarks/run-replay "$(TRACE)"

soak: ## Run the long versions of the seeded fault injection tests
	KERF_FAULTS=200 KERF_LIFECYCLES=10000 cargo test --release --locked --workspace --test e2e -- --nocapture random_faults soak_preserves_invariants

fuzz: ## Run the long version of the fuzz tests
	KERF_FUZZ_CASES=100000 cargo test --locked --workspace --lib --test limiter -- fuzzed

release: ## Build the image, the chart, plain manifests and the kubectl plugin in target/dist
	deploy/release

release-check: ## Check that the last commit's kubectl plugin installs with cargo and works
	cargo test --locked --workspace --test e2e -- --ignored cargo_install_builds
