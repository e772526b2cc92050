"""What the benchmarks share. It holds no benchmark."""
