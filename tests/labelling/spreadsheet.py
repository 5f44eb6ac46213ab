"""A stand-in for a spreadsheet, which reads a file once and later saves all that it read."""

import csv


class Spreadsheet:
    def __init__(self, file):
        self.file = file
        with open(file, encoding="utf-8-sig", newline="") as text:
            reader = csv.DictReader(text)
            self.rows = list(reader)
            self.header = list(reader.fieldnames)

    def row(self, name):
        return next(row for row in self.rows if row["path"].rpartition("/")[2] == name)

    def edit(self, name, **cells):
        self.header += [column for column in cells if column not in self.header]
        self.row(name).update(cells)
        return self

    def delete(self, name):
        self.rows.remove(self.row(name))
        return self

    def append(self, **cells):
        self.header += [column for column in cells if column not in self.header]
        self.rows.append(cells)
        return self

    def save(self, delimiter=","):
        with open(self.file, "w", encoding="utf-8-sig", newline="") as text:
            writer = csv.DictWriter(text, self.header, delimiter=delimiter)
            writer.writeheader()
            writer.writerows(self.rows)

    def labels(self):
        """Returns the label and the status of each image that has either, by its file's name."""
        column = "tags" if "tags" in self.header else "label"
        return {
            row["path"].rpartition("/")[2]: (row[column], row["label_status"])
            for row in self.rows
            if row[column] or row["label_status"]
        }
