"""The running kernel: BTF, symbols, features and libbpf. Standard library only."""
