"""Shows that the simulation can fail: takes each rule out of a copy of the code, and expects a story to catch that.

python3 tests/simulation/mutate.py [--check] [NAME ...]
"""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SEEDS = "0..400"

# The name, the file, some of its text, and what takes the place of that.
MUTATIONS: list[tuple[str, str, str, str]] = [
    (
        "1-seal-last",
        "src/checkpoint/commit.rs",
        "self.land(&seal, std::mem::take(&mut waiting), None).await?;",
        # A seal cannot be built before a table's first commit, and that error would hide what the judge finds.
        'if waiting.iter().all(|member| member.changes().is_some() && member.target.table().head("main").is_some()) {'
        "self.land(&seal, Vec::new(), Some(cut)).await?;"
        "self.land(&seal, waiting, None).await?;"
        "self.last_checkpoint = seal.checkpoint;"
        "cut.members.iter().filter_map(Member::changes).for_each(Changes::settle);"
        "return Ok(seal); }"
        "self.land(&seal, std::mem::take(&mut waiting), None).await?;",
    ),
    ("2-asserted-ref", "src/lake/snapshot.rs", "commit.require_head(self.branch);", "commit.requirements.truncate(4);"),
    (
        "3-acknowledge-sealed",
        "src/pipeline/follow/mod.rs",
        "self.report(feed, has_caught_up);",
        "self.report(feed, has_caught_up); self.schedule.place().inspect(|at| feed.acknowledge((*at).clone()));",
    ),
    (
        "4-drop-what-it-has",
        "src/checkpoint/recovery.rs",
        "Some(seal) if is_newer(seal) && source.covers(&own, &seal.floor.source) => own,",
        "",
    ),
    (
        "4-first-cut",
        "src/pipeline/start.rs",
        "Schedule::new(seal, not_before, head)",
        "Schedule::new(seal, vec![], head)",
    ),
    ("5-ours-has-landed", "src/checkpoint/fence.rs", "None => Outcome::Landed,", "None => Outcome::NotLanded,"),
    (
        "5-anothers-commit",
        "src/checkpoint/fence.rs",
        "Some(epoch) => return Err(self.rival(epoch)),",
        "Some(_) => Outcome::NotLanded,",
    ),
    (
        "6-lost-log",
        "src/pipeline/start.rs",
        "None, Purpose::Follow).await?, true))",
        "None, Purpose::Follow).await?, false))",
    ),
    ("6-rollback", "src/checkpoint/history.rs", "if !descends {", "if false {"),
    (
        "carry-deletes",
        "src/maintenance/compaction/swap.rs",
        "carried.extend(group.carry(|path| self.deleted.rows(path)));",
        "",
    ),
]


def verdict(copy: Path) -> str | None:
    """What the first story that fails has found."""
    command = ["cargo", "test", "--locked", "--workspace", "--test", "simulation", "--", "--nocapture"]
    target = {"CARGO_TARGET_DIR": os.environ.get("CARGO_TARGET_DIR", str(ROOT / "target"))}
    environment = os.environ | target | {"FRAZIL_TEST_SEEDS": SEEDS}
    run = subprocess.run([*command, "every_story"], cwd=copy, env=environment, capture_output=True, text=True)
    found = re.search(r"^At .*\n(.*)\n(?:.*\n)*?(Seed \d+) fails", run.stderr, re.MULTILINE)
    if run.returncode != 0 and not found:
        raise SystemExit(run.stderr)
    return f"{found[2]}: {found[1][:150]}" if found else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only see that each still fits the code")
    parser.add_argument("names", nargs="*", help="all by default")
    options = parser.parse_args()
    for name, file, text, _ in MUTATIONS:
        if (ROOT / file).read_text().count(text) != 1:
            raise SystemExit(f"{name} no longer fits {file}; mend it in {Path(__file__).name}")
    if options.check:
        return

    survivors = []
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(ROOT, Path(folder) / "frazil", ignore=shutil.ignore_patterns(".git", "target"))
        for name, file, text, instead in MUTATIONS:
            if name in options.names or not options.names:
                original = (copy / file).read_text()
                (copy / file).write_text(original.replace(text, instead))
                try:
                    found = verdict(copy)
                finally:
                    (copy / file).write_text(original)
                    # Or cargo would take the faulty build in the shared target folder for that of the checkout.
                    (ROOT / file).touch()
                print(f"{name:22}{found or 'NOT CAUGHT'}", flush=True)
                survivors += [] if found else [name]
    if survivors:
        raise SystemExit(f"no story of the seeds {SEEDS} has caught {', '.join(survivors)}")


if __name__ == "__main__":
    main()
