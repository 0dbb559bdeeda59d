"""The attention kernels. Each module gives one `Kernel`, which `registry.KERNELS` lists."""
