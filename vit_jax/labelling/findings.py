"""An audit's findings as a queue, which stays true while the labels change under it."""

import collections
from typing import Any

from vit_jax.datasets.sources.columns import LABELLED, NO_CLASS, REMOVED
from vit_jax.datasets.sources.label_sheet import Row, names_in
from vit_jax.labelling.audit import Audit, Finding
from vit_jax.labelling.history import Entry


def own_label(row: Row) -> str:
    """Returns the label that an audit would see. An accepted suggestion is none."""
    return row.label if row.status == LABELLED else ""


class Findings:
    """The findings of one audit. `numbers` has each image's number, by its path at that time."""

    def __init__(self, audit: Audit, numbers: dict[str, int]) -> None:
        self.not_checked = audit.not_checked
        self._found: list[Finding] = []
        for finding in audit.findings:
            other = finding.get("same_as", "")
            if finding["path"] in numbers and (other in numbers or not other):
                ids = {"id": numbers[finding["path"]], "other_id": numbers.get(other)}
                self._found.append(finding | ids)
        self._members: dict[str, list[int]] = collections.defaultdict(list)  # Of each class.
        for row, path in enumerate(audit.images.ids):
            if path in numbers and (label := audit.images.label(row)):
                self._members[label].append(numbers[path])

    def unchecked_labels(self, entries: list[Entry]) -> int:
        """Counts the images that have been given their first label since the audit."""
        checked = {number for members in self._members.values() for number in members}
        return sum(bool(own_label(x.row)) for n, x in enumerate(entries) if n not in checked)

    def unsettled(self, entries: list[Entry], missing: set[int]) -> list[Finding]:
        """Returns the findings that still need an answer, with the names and paths of now."""
        names = {"": ""} | {name: self._name_now(name, entries) for name in self._members}
        unsettled = []
        for finding in self._found:
            numbers = [n for n in (finding["id"], finding["other_id"]) if n is not None]
            is_gone = any(
                n in missing or entries[n].row.status in (REMOVED, NO_CLASS) for n in numbers
            )
            path, _, row = entries[finding["id"]]
            if is_gone or finding["kind"] in names_in(row.audited):
                continue
            now: dict[str, Any] = {"path": path, "label": own_label(row)}
            is_as_audited = now["label"] == names.get(finding["label"])
            if finding["kind"] == "label":
                now["suggestion"] = names.get(finding["suggestion"], finding["suggestion"])
                if not is_as_audited or now["suggestion"] == now["label"]:
                    continue
            if finding["kind"] == "duplicate":
                now["same_as"], _, other_row = entries[finding["other_id"]]
                now["other_label"] = own_label(other_row)
                is_as_audited &= now["other_label"] == names.get(finding["other_label"])
                labels_differ = len({now["label"], now["other_label"]} - {""}) == 2
                now["unclear"] = labels_differ and (finding["unclear"] or not is_as_audited)
            unsettled.append(finding | now)
        return unsettled

    def _name_now(self, name: str, entries: list[Entry]) -> str:
        """Follows a class through renames, in the page or in the file, by asking its images."""
        labels = collections.Counter(own_label(entries[n].row) for n in self._members[name])
        del labels[""]
        return name if name in labels or not labels else labels.most_common(1)[0][0]
