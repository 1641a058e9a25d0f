"""PyTorch's own copies sent through the library, and moves of PyTorch objects."""

import sys

# Under `python -m peer_dlpack.torch`, the program must be the one to import PyTorch: it may first
# set variables that the import reads.
if sys.argv[:1] != ["-m"] or not sys.orig_argv[-len(sys.argv) :][0].endswith(__name__):
    from peer_dlpack.torch._comfy import patch_comfy_kitchen, unpatch_comfy_kitchen
    from peer_dlpack.torch._copy import copyto
    from peer_dlpack.torch._install import install, uninstall
    from peer_dlpack.torch._offload import offload
    from peer_dlpack.torch._operation import on_device
    from peer_dlpack.torch._pool import mem_pool, trim_mem_pool
    from peer_dlpack.torch._to import to

__all__ = [
    "copyto",
    "install",
    "mem_pool",
    "offload",
    "on_device",
    "patch_comfy_kitchen",
    "to",
    "trim_mem_pool",
    "uninstall",
    "unpatch_comfy_kitchen",
]
