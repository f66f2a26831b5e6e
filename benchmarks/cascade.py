"""The whole command, timed: saving, added error, wall time and peak memory for each seed.

python benchmarks/cascade.py --seeds 0 1 2 3 4
python benchmarks/cascade.py --seeds 0 --set task=mnist data_dir=DIR max_added_error=0.0017
"""

from statistics import median

from common import parser_for, run_command


def main() -> None:
    arguments = parser_for(__doc__, seeds=3, data=False).parse_args()
    runs = [run_command([*arguments.set, f"seed={seed}"]) for seed in arguments.seeds]
    print("\nseed  certified  MAC ratio   saved  fallback accuracy  added error  seconds  peak GB")
    for seed, (report, seconds, memory) in zip(arguments.seeds, runs, strict=True):
        test = report["test"]
        print(
            f"{seed:4}  {report['guarantee']['certified']!s:9}  {test['mac_ratio']:9.2f}  "
            f"{1 - 1 / test['mac_ratio']:6.1%}  {1 - test['fallback']['error']:17.2%}  "
            f"{test['added_error']:+11.2%}  {seconds:7.0f}  {memory:7.2f}"
        )
    print(f"median MAC ratio {median(report['test']['mac_ratio'] for report, *_ in runs):.2f}")


if __name__ == "__main__":
    main()
