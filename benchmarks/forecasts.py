"""One step ahead on two series, tested on the last fifth of each file.

python benchmarks/forecasts.py DATA_DIR
"""

from common import parser_for, report_of

# The test sizes are the observed targets in the last 20% of each file's lines, but for 150 of
# pollution's 8,666, which follow gaps and so get no forecast.
SERIES = {
    "sunspots": ["task.path={}/monthly-sunspots.csv", "task.target=1", "task.ignore=[0]", "split.test=564"],
    "pollution": ["task.path={}/pollution.csv", "task.target=pm2.5", "task.ignore=[year]", "split.test=8516"],
}


def main() -> None:
    arguments = parser_for(__doc__).parse_args()
    for name, own in SERIES.items():
        overrides = [override.format(arguments.data_dir) for override in own]
        report = report_of(["task=table", "task.kind=forecast", *overrides, *arguments.set])
        test = report["test"]
        low, high = test["cascade"]["error_interval"]
        print(
            f"{name}: RMSE {test['cascade']['error']:.2f} ({low:.2f} to {high:.2f}), {test['samples']} rows, "
            f"{test['cascade']['deferred']} unanswered; linear {test['compared']['linear']['error']:.2f}; "
            f"last value {test['compared']['last_value']['error']:.2f}; {report['search']['seconds']:.0f} s"
        )


if __name__ == "__main__":
    main()
