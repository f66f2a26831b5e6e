"""Writes stand-ins for your own files under data/: a table, or image folders with a trained network.

python make_data.py table|images
"""

import csv
import random
import sys
from datetime import date, timedelta
from pathlib import Path

DATA = Path("data")


def table() -> None:
    rng = random.Random(0)
    for name, numbers in {"customers": range(600), "new_customers": range(600, 620)}.items():
        with (DATA / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            rows = csv.writer(file, delimiter=";")
            rows.writerow(["customer_id", "joined", "plan", "spend", "calls", "comment", "churn"])
            for number in numbers:
                plan = rng.choice(["monthly", "yearly"])
                calls = rng.randrange(8)
                leaves = calls + 3 * (plan == "monthly") + rng.gauss(0, 1) > 7
                joined = date(2023, 1, 1) + timedelta(days=rng.randrange(700))
                spend = f"{rng.uniform(5, 90):.2f}".replace(".", ",") if rng.random() < 0.95 else "?"
                comment, churn = ("cancelled", "yes") if leaves else ("", "no")
                rows.writerow([f"C{number:04}", joined, plan, spend, calls, comment, churn])


def images() -> None:
    import shapes
    import torch

    train = shapes.Shapes(600)
    for folder, dataset in {"shapes": train, "unseen": shapes.Shapes(900, seed=1)}.items():
        for row in range(len(dataset)):
            image, name = dataset[row]
            (DATA / folder / name).mkdir(parents=True, exist_ok=True)
            image.save(DATA / folder / name / f"{row}.png")
    torch.save(shapes.trained(train).state_dict(), DATA / "net.pt")


if __name__ == "__main__":
    DATA.mkdir(exist_ok=True)
    {"table": table, "images": images}[sys.argv[1]]()
