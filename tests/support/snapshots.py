"""Makes CUDA memory snapshots as torch writes them, from a small model of its allocator."""

import pickle

MIB = 1 << 20
TORCH = "/env/lib/python3.11/site-packages/torch/"


def frame(filename, line, name):
    return {"filename": filename, "line": line, "name": name}


def forward(line, caller=30):
    return [
        frame("??", 0, "at::_ops::add_Tensor::call(at::Tensor const&)"),
        frame("/home/me/model.py", line, "forward"),
        frame(TORCH + "nn/modules/module.py", 1790, "_call_impl"),
        frame("/home/me/train.py", caller, "main"),
    ]


MAIN = frame("/home/me/train.py", 40, "main")
LOADING = [frame(TORCH + "nn/modules/module.py", 930, "_apply"), MAIN]
BACKWARD = [frame("??", 0, "torch::autograd::Engine::thread_main(std::shared_ptr<GraphTask>)")]
OPTIMIZER = [frame(TORCH + "optim/adam.py", 150, "_init_group"), MAIN]


class Allocator:
    """First fit, in MiB. It takes a new segment when no gap holds the request."""

    def __init__(self, device=0):
        self.device, self.segments, self.live, self.trace = device, {}, {}, []

    def note(self, action, size, frames=(), **more):
        time = 1_700_000_000_000_000 + 100 * len(self.trace)
        entry = {"action": action, "size": size, "stream": 0, "time_us": time}
        self.trace.append({**entry, "frames": list(frames), **more})

    def blocks(self, start):
        at, end = start, start + self.segments[start]
        for address in sorted(each for each in self.live if start <= each < end):
            if address > at:
                yield at, address - at, None
            size, frames = self.live[address]
            yield address, size, frames
            at = address + size
        if at < end:
            yield at, end - at, None

    def alloc(self, mib, frames=()):
        size = mib * MIB
        blocks = (block for start in self.segments for block in self.blocks(start))
        address = next((at for at, room, used in blocks if used is None and room >= size), None)
        if address is None:
            address = (len(self.segments) + 1) << 40
            self.segments[address] = size
            self.note("segment_alloc", size, frames, addr=address)
        self.live[address] = size, list(frames)
        self.note("alloc", size, frames, addr=address)
        return address

    def free(self, *addresses):
        for address in addresses:
            size, _ = self.live.pop(address)
            self.note("free_requested", size, addr=address)
            self.note("free_completed", size, addr=address)

    def refuse(self, mib, frames, free_mib):
        self.note("oom", mib * MIB, frames, device_free=free_mib * MIB)

    def train(self, steps, each_step=lambda step: None):
        """100 MiB of weights, as much of gradients, twice that of state, 300 of activations."""
        self.alloc(100, LOADING)
        for step in range(steps):
            activations = self.alloc(200, forward(11)), self.alloc(100, forward(12))
            each_step(step)
            scratch, gradients = self.alloc(10, BACKWARD), self.alloc(100, BACKWARD)
            self.free(scratch, *activations)
            if not step:
                self.alloc(200, OPTIMIZER)
            self.free(self.alloc(20, OPTIMIZER), gradients)
        return self

    def described(self):
        return [
            {
                "device": self.device,
                "address": start,
                "total_size": size,
                "allocated_size": sum(room for _, room, used in self.blocks(start) if used),
                "blocks": [
                    {
                        "address": at,
                        "size": room,
                        "state": "inactive" if used is None else "active_allocated",
                        "frames": used or [],
                    }
                    for at, room, used in self.blocks(start)
                ],
            }
            for start, size in self.segments.items()
        ]


def snapshot(*allocators):
    return {
        "segments": [segment for each in allocators for segment in each.described()],
        "device_traces": [each.trace for each in allocators],
    }


def pickled(*allocators):
    return pickle.dumps(snapshot(*allocators))
