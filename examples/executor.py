"""Python functions as jobs. It needs `raykorn up --config ray-config.yaml`."""

from raykorn.cluster import Client


def primes_below(limit: int) -> int:
    if limit < 0:
        raise ValueError("the limit is negative")
    return sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in range(2, limit))


with Client().executor(queue="root.analytics", cpu=1) as executor:
    print(list(executor.map(primes_below, [10, 1000, 100_000])))
    print(repr(executor.submit(primes_below, -1).exception()))
