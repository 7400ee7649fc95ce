"""One 720p clip's decode beside other decoders', and memory.

Arguments, if any, select among: decode, memory, span.
"""

import importlib.util
import os
import shutil
import statistics
import sys
import time
from concurrent.futures import wait

import av
import numpy as np
import psutil

from benchmarks.common import print_table, workspace
from swift_omni_grpo import Settings
from swift_omni_grpo.media.engine import MediaEngine
from swift_omni_grpo.utils.processes import descendants
from tests.support import flashes, media

MEDIA = {"FPS": 2.0, "FPS_MAX_FRAMES": 32, "VIDEO_MIN_TOKEN_NUM": 4, "VIDEO_MAX_TOKEN_NUM": 128}


def film(path, seed):
    """20 s of a panning picture: 720p H.264 at 30 frames and 3 Mbit a second with B-frames, and AAC sound."""
    with av.open(str(path), "w") as container:
        picture = container.add_stream("libx264", rate=30, options={"preset": "superfast", "b": "3M"})
        picture.width, picture.height = 1280, 720
        track = container.add_stream("aac", rate=44100, layout="mono")
        sound = av.AudioFrame.from_ndarray(media.sweep(20, 44100, seed)[None], format="fltp", layout="mono")
        sound.sample_rate, sound.pts = 44100, 0
        packets = [*track.encode(sound), *track.encode(None)]
        scene = media.noise(seed, 90, 214).repeat(12, 0).repeat(12, 1)
        for step in range(600):
            packets += picture.encode(
                av.VideoFrame.from_ndarray(scene[:, 2 * step :][:, :1280].copy(), format="yuv420p")
            )
        container.mux(sorted([*packets, *picture.encode(None)], key=lambda packet: packet.dts * packet.time_base))
    return str(path)


def looped(source, path, times):
    with av.open(str(path), "w") as copy, av.open(source) as first:
        streams = [copy.add_stream_from_template(stream) for stream in first.streams]
        for turn in range(times):
            with av.open(source) as original:
                for packet in (p for p in original.demux() if p.size and 0 <= p.pts * p.time_base < 19.97):
                    shift = round(20 * turn / packet.time_base)
                    packet.pts, packet.dts, packet.stream = (
                        packet.pts + shift,
                        packet.dts + shift,
                        streams[packet.stream.index],
                    )
                    copy.mux(packet)
    return str(path)


def decode(engine, films):
    """Each gives the same 32 resized frames. Ours also gives the sound, and crosses a process boundary."""
    from qwen_omni_utils import vision_process

    vars(vision_process).update(MEDIA)
    readers = {"plugin": lambda path: engine.read([flashes.job("video", path, constants=MEDIA)])[0].frames}
    for name in (name for name in ("decord", "torchcodec") if importlib.util.find_spec(name)):

        def stock(path, name=name):
            vision_process.get_video_reader_backend = lambda: name
            return vision_process.fetch_video({"video": path}, 16).numpy()

        readers[name] = stock
    seconds = {name: [] for name in readers}
    for path in films:
        frames = []
        for name, read in readers.items():
            started = time.perf_counter()
            frames.append(read(path))
            seconds[name].append(time.perf_counter() - started)
        assert all(np.array_equal(frames[0], other) for other in frames)
    print_table(
        [f"{name}, s" for name in seconds], [[f"{statistics.median(values[1:]):.2f}" for values in seconds.values()]]
    )


def memory(engine, folder, short):
    def worker_peak(path):
        futures, peak = engine.start([flashes.job("video", path, constants=MEDIA, rate=16001)]), 0
        while wait(futures, 0.02).not_done:
            for worker in descendants(engine.pool._parent.pid):
                try:
                    peak = max(peak, worker.memory_full_info().uss)
                except psutil.NoSuchProcess:
                    break
        assert len(futures[0].result().frames) == 32
        return peak >> 20

    engine.read([flashes.job("audio", short)])
    print_table(
        ["Worker's own MB, 20 s clip", "10 min clip"],
        [[worker_peak(short), worker_peak(looped(short, folder / "long.mp4", 30))]],
    )
    small, samples = media.clip(folder / "small.mp4", 4, size=(256, 256)), []
    for number in range(1, 501):
        engine.read([flashes.job("video", shutil.copy(small, folder / f"copy-{number}.mp4"), constants=MEDIA)])
        if number % 100 == 0:
            processes = [psutil.Process(), *descendants(os.getpid())]
            samples.append([number, sum(p.memory_info().rss for p in processes[:2]) >> 20, processes[0].num_fds()])
    print_table(["Distinct clips", "MB, reader and workers' parent", "Descriptors"], samples)


def span(engine, folder, short):
    """Ten seconds with audio from the first and from the last minute of an hour. No span is asked for twice."""
    hour, seconds = looped(short, folder / "hour.mp4", 180), {20: [], 3560: []}
    for turn in range(6):
        for first, times in seconds.items():
            part = {"start": first + turn, "end": first + turn + 10, "frames": 32, "pixels": 128 * 32**2}
            started = time.perf_counter()
            (clip,) = engine.read([flashes.job("video", hour, span=part, max_bytes=10**10, max_seconds=4000)])
            times.append(time.perf_counter() - started)
            assert len(clip.frames) == 32 and len(clip.audio) == 160_000
    os.remove(hour)
    start, end = (statistics.median(times[1:]) for times in seconds.values())
    print_table(
        ["Span at the start, s", "At the end, s", "Ratio"], [[f"{one:.2f}" for one in (start, end, end / start)]]
    )


def five_films(folder):
    """Kept between runs, since they take a minute to encode."""
    (shelf := folder.with_name(f"omni-grpo-films-{os.getuid()}")).mkdir(exist_ok=True)
    paths = [shelf / f"{seed}.mp4" for seed in range(5)]
    for seed, path in enumerate(paths):
        if not path.exists():
            shutil.move(film(folder / path.name, seed), path)
    return list(map(str, paths))


def main(parts):
    folder = workspace("media")
    films = five_films(folder)
    engine = MediaEngine(Settings(cache_dir=folder / "cache"))
    if "decode" in parts:
        decode(engine, films)
    if "memory" in parts:
        memory(engine, folder, films[0])
    if "span" in parts:
        span(engine, folder, films[0])


if __name__ == "__main__":
    main(sys.argv[1:] or ["decode", "memory", "span"])
