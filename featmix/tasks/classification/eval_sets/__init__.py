"""A classifier's test sets: its own, the robustness benchmarks, and any folder of classes."""
