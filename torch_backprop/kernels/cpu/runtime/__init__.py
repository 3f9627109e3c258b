"""What the CPU kernels share: vectors, memory, compiling and launching."""
