"""Overlapping of the stages of a stream of chunks, in bounded memory. Arrow, polars and NumPy release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch_chunks[T](chunks: Iterator[T], count: int = 2) -> Iterator[T]:
    """Yield `chunks`, while a background thread produces the next `count` of them."""
    with ThreadPoolExecutor(1) as pool:
        futures = deque(pool.submit(next, chunks, None) for _ in range(count))
        while (chunk := futures.popleft().result()) is not None:
            futures.append(pool.submit(next, chunks, None))
            yield chunk


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T], thread_count: int = 2) -> Iterator[R]:
    """Like `map`, with `function` running ahead in `thread_count` threads. The calling thread iterates `items`."""
    with ThreadPoolExecutor(thread_count) as pool:
        futures: deque[Future[R]] = deque()
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
