"""The queue of GPU measurements, which benchmark/gpu_check.sh runs."""
