"""PyTorch's tensors between processes, and `mem_pool` as NCCL's symmetric windows."""

import ctypes
import pickle
from ctypes import byref, c_size_t, c_void_p
from multiprocessing.reduction import ForkingPickler

import pytest
from sharing_support import peer
from support import GIB, MIB, eventually, isolated, need

import peer_dlpack as pd

torch = need("torch")


def negate(sock):
    tensors = [torch.from_dlpack(it) for it in pd.recv(sock)]
    for tensor in tensors:
        tensor.neg_()
    pd.send(sock, tensors[0].float().sum())
    sock.recv(1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_write_by_pytorch_shows_in_the_sender(device):
    matrix = torch.arange(60, device=device).view(6, 10)
    originals = [matrix.bfloat16().T, matrix.to(torch.complex64)[1::2], matrix[2, 3]]
    shared = [torch.from_dlpack(it) for it in pd.share(originals)]
    with peer(negate) as (sock, _):
        pd.send(sock, shared)
        assert torch.from_dlpack(pd.recv(sock)).item() == -matrix.sum().item()
    assert all(torch.equal(ours, -it) for ours, it in zip(shared, originals, strict=True))


def echo_in_stream_order(sock, rounds):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for _ in range(rounds):
            pd.send(sock, torch.from_dlpack(pd.recv(sock, stream=stream)) + 1, stream=stream)
    stream.synchronize()


@pytest.mark.gpu
def test_slow_kernels_are_waited_for_on_both_sides():
    total = torch.zeros(8 * MIB, device="cuda")
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.default_stream())
    with peer(echo_in_stream_order, 50) as (sock, _), torch.cuda.stream(stream):
        for turn in range(50):
            torch.cuda._sleep(2_000_000)
            total = total + 1
            pd.send(sock, total, stream=stream if turn % 5 else None)
            total = torch.from_dlpack(pd.recv(sock, stream=stream if turn % 7 else None))
        assert total.min().item() == total.max().item() == 100


def share_from_the_pool():
    pool = pd.torch.mem_pool()

    def allocate(value):
        with torch.cuda.use_mem_pool(pool):
            return torch.full((MIB,), value, device="cuda")

    tensor = allocate(2.0)
    address = tensor.data_ptr()
    assert pd.share(tensor).data_ptr() == address
    with peer(negate, is_killed=True) as (sock, _):
        pd.send(sock, [tensor])
        assert torch.from_dlpack(pd.recv(sock)).item() == -2 * MIB
        assert tensor.max().item() == -2
        del tensor
        pd.synchronize()
        assert allocate(5.0).data_ptr() != address
    assert eventually(lambda: allocate(5.0).data_ptr() == address)


@pytest.mark.gpu
def test_a_pooled_tensor_is_shared_with_no_copy_and_not_reused_under_its_receiver():
    isolated(share_from_the_pool)


def free_bytes():
    torch.cuda.synchronize()
    return torch.cuda.mem_get_info()[0]


def register_a_window():
    nccl, communicator, window = ctypes.CDLL("libnccl.so.2"), c_void_p(), c_void_p()
    torch.zeros(1, device="cuda")
    assert nccl.ncclCommInitAll(byref(communicator), 1, None) == 0
    pool, symmetric, float32 = pd.torch.mem_pool(), 1, 7
    for _ in range(2):
        with torch.cuda.use_mem_pool(pool):
            both = torch.empty(2, GIB // 8, device="cuda")
        both[0].normal_()
        where, stream = map(c_void_p, (both.data_ptr(), torch.cuda.current_stream().cuda_stream))
        size = c_size_t(both.nbytes)
        assert nccl.ncclCommWindowRegister(communicator, where, size, byref(window), symmetric) == 0
        assert window.value
        into, count = c_void_p(both[1].data_ptr()), c_size_t(both[0].numel())
        assert nccl.ncclAllReduce(where, into, count, float32, 0, communicator, stream) == 0
        assert torch.equal(both[0], both[1])
        assert nccl.ncclCommWindowDeregister(communicator, window) == 0
        torch.cuda.empty_cache()
        before = free_bytes()
        del both
        pd.torch.trim_mem_pool()
        assert free_bytes() - before >= GIB
    assert nccl.ncclCommDestroy(communicator) == 0


@pytest.mark.gpu
def test_nccl_takes_pool_memory_as_a_window_and_a_trim_gives_it_back():
    isolated(register_a_window)


def register_through_pytorch(store):
    dist, gpu = torch.distributed, torch.device("cuda", 0)
    dist.init_process_group("nccl", init_method=store, rank=0, world_size=1, device_id=gpu)
    backend = dist.group.WORLD._get_backend(gpu)
    with torch.cuda.use_mem_pool(pd.torch.mem_pool()):
        kept = torch.arange(99.0, device=gpu)
    for _ in range(2):
        pool = pd.torch.mem_pool()
        backend.register_mem_pool(pool, symm=True)
        with torch.cuda.use_mem_pool(pool):
            tensor = torch.ones(GIB // 4, device=gpu)
            with pytest.raises(RuntimeError, match="in use"):
                pd.torch.trim_mem_pool()
        dist.all_reduce(tensor)
        assert tensor.min().item() == tensor.max().item() == 1
        backend.deregister_mem_pool(pool)
        before = free_bytes()
        del tensor
        pd.torch.trim_mem_pool()
        assert free_bytes() - before >= GIB
    assert kept.tolist() == list(range(99))
    dist.destroy_process_group()


@pytest.mark.gpu
def test_pytorch_registers_the_pool_and_a_trim_keeps_live_tensors(tmp_path):
    isolated(register_through_pytorch, f"file://{tmp_path}/store")


def pickle_behind_a_side_stream():
    shared = pd.share(torch.zeros(MIB, device="cuda"))
    tensor, stream = torch.from_dlpack(shared), torch.cuda.Stream()
    for value, is_pickled_there in ((1, True), (2, False)):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(500_000_000)
            tensor.fill_(value)
            message = ForkingPickler.dumps(shared) if is_pickled_there else pd.share(shared)
        message = message if is_pickled_there else ForkingPickler.dumps(message)
        assert torch.from_dlpack(pickle.loads(message)).min().item() == value


@pytest.mark.gpu
def test_a_pickle_follows_the_stream_that_was_current_for_it_or_for_share():
    isolated(pickle_behind_a_side_stream)
