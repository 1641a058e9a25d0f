"""Whether PyTorch's allocator can be told of a stream that uses its memory."""

import functools
import warnings

import torch


def stream_to_record(gpu: int, handle: int) -> torch.Stream | None:
    """The current stream of `gpu`, which has this handle, unless tensors must be held instead."""
    identity = torch._C._cuda_getCurrentStream(gpu)
    # An external stream, whose id is its handle, may be destroyed before the tensor is freed.
    is_external = identity[0] == handle and handle > 2
    if is_external or torch._C._len_torch_dispatch_stack() or not _allocator_records(gpu):
        return None
    return _stream(*identity)


_stream = functools.lru_cache(maxsize=256)(torch.Stream)


@functools.cache
def _allocator_records(gpu: int) -> bool:
    backend = torch.cuda.get_allocator_backend()
    if backend == "cudaMallocAsync":
        # It warns once if a tensor's own stream is recorded, so spend that warning here.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.empty(1, device=gpu).record_stream(torch.cuda.current_stream(gpu))
    return backend in ("native", "cudaMallocAsync")
