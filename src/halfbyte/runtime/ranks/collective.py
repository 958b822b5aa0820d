"""Sums a tensor over the ranks, with torch.distributed. Only a rank's process imports this."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from halfbyte.backends.cuda.driver import interpreting
from halfbyte.backends.protocol import Precision, Tensor
from halfbyte.runtime.ranks.messages import PeerError
from halfbyte.runtime.ranks.shares import even_share

# The parent notices a death, and a hang that uses no CPU time. This is for any other hang, and must
# outlast the longest that a rank can lag by: reading weights, compiling kernels, encoding an image.
_TIMEOUT = timedelta(minutes=10)
_WHOLE_EXCHANGE_BYTES = 256 << 10  # up to here a second round costs more than the bytes it saves
_GATHERED_BYTES = 32 << 20


def join(
    store: str, rank: int, count: int, device: str, precision: Precision
) -> Callable[[Tensor], Tensor]:
    """Meets the other ranks through the file `store`, and returns the device's `all_reduce`."""
    on_gpu = device != "cpu" and not interpreting()
    _stay_on_loopback()
    if on_gpu:
        os.environ["NCCL_GRAPH_REGISTER"] = "0"  # one rank may replay what another runs eagerly
        torch.cuda.set_device(device)
    else:
        torch.set_num_threads(1)  # the kernels' own threads have the cores
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=dist.FileStore(store, count),  # type: ignore[attr-defined]
        rank=rank,
        world_size=count,
        timeout=_TIMEOUT,
        device_id=torch.device(device) if on_gpu else None,
    )
    if on_gpu:
        add_up = _gathered_sum if precision == "exact" and count > 2 else _nccl_sum
        add_up(torch.zeros(1, device=device))  # so that NCCL's buffers exist before any recording
        return add_up
    if device == "cpu":
        return lambda x: _exchanged_sum(torch.from_numpy(x)).numpy()
    return _exchanged_sum


def _stay_on_loopback() -> None:
    """Keeps gloo and NCCL from listening on the machine's outward address."""
    loopback = "lo0" if any(name == "lo0" for _, name in socket.if_nameindex()) else "lo"
    os.environ.pop("NCCL_COMM_ID", None)
    os.environ.update(
        GLOO_SOCKET_IFNAME=loopback,
        NCCL_SOCKET_IFNAME=f"={loopback}",
        NCCL_IB_DISABLE="1",
        NCCL_RAS_ENABLE="0",  # a diagnostic service on a fixed port
    )


def _nccl_sum(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    dist.all_reduce(x)
    return x


def _gathered_sum(x: torch.Tensor) -> torch.Tensor:
    """Sums in the order of the ranks, which NCCL does not keep. It gathers a piece at a time,
    since whole terms from every rank would take memory that the plan has given to the cache."""
    count, x = dist.get_world_size(), x.contiguous()
    for piece in torch.split(x.view(-1), _GATHERED_BYTES // (count * x.element_size())):
        terms = [torch.empty_like(piece) for _ in range(count)]
        dist.all_gather(terms, piece)
        piece.copy_(_in_rank_order(terms))
    return x


def _exchanged_sum(x: torch.Tensor) -> torch.Tensor:
    """Sums in the order of the ranks, each of which sends to every other. In a ring, the order
    of an element's terms would depend on where in the batch it lies."""
    count, x = dist.get_world_size(), x.contiguous()
    if count == 2 or x.nbytes <= _WHOLE_EXCHANGE_BYTES:
        return _sum_of_pieces([x] * count)
    flat, shares = x.view(-1), (even_share(x.numel(), rank, count) for rank in range(count))
    pieces = [flat[share.start : share.stop] for share in shares]
    total = _sum_of_pieces(pieces)
    _exchange([total] * count, pieces)
    pieces[dist.get_rank()].copy_(total)
    return x


def _sum_of_pieces(pieces: list[torch.Tensor]) -> torch.Tensor:
    """Rank r gets the sum of every rank's `pieces[r]`."""
    own = pieces[dist.get_rank()]
    terms = [own if r == dist.get_rank() else torch.empty_like(own) for r in range(len(pieces))]
    _exchange(pieces, terms)
    return _in_rank_order(terms)


def _exchange(outgoing: list[torch.Tensor], incoming: list[torch.Tensor]) -> None:
    peers = [peer for peer in range(len(outgoing)) if peer != dist.get_rank()]
    try:
        transfers = [dist.irecv(incoming[peer], peer) for peer in peers]
        transfers += [dist.isend(outgoing[peer], peer) for peer in peers]
        for transfer in transfers:
            assert transfer is not None
            transfer.wait()
    except RuntimeError as error:
        raise PeerError(str(error)) from error


def _in_rank_order(terms: list[torch.Tensor]) -> torch.Tensor:
    total, *others = terms
    for term in others:
        total += term
    return total
