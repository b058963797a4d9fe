"""What one request's logits processor costs the seven others in its batch."""

import argparse
import statistics
import time

import pyllama

REQUESTS, TOKENS, ROUNDS = 8, 64, 5


def quick(input_ids, scores):
    scores[input_ids[-20:]] -= 1
    return scores


def slow(input_ids, scores):
    time.sleep(0.03)
    return scores


def seconds_for_the_others(engine, processors):
    def submit(number, processors):
        sampling = pyllama.Sampling(seed=number, ignore_eos=True, logits_processors=processors)
        return engine.submit(f"Story {number}. Once upon a time", TOKENS, sampling)

    start = time.perf_counter()
    first = submit(0, processors)
    for other in [submit(number, []) for number in range(1, REQUESTS)]:
        other.result()
    seconds = time.perf_counter() - start
    first.cancel()
    first.result()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    cases = {"none": [], "quick": [quick], "30 ms": [slow]}
    with pyllama.Engine(pyllama.Model(parser.parse_args().model)) as engine:
        seconds_for_the_others(engine, [])
        rounds = [
            {name: seconds_for_the_others(engine, each) for name, each in cases.items()}
            for _ in range(ROUNDS)
        ]
    for name in list(cases)[1:]:
        ratio = statistics.median(times["none"] / times[name] for times in rounds)
        print(f"beside a {name} processor, the others run at {ratio:.2f} of their speed")


if __name__ == "__main__":
    main()
