// Table sorting and CSV export.

import { queryAll, preserveFocus, delegateEvent } from "./dom.js";

const collator = new Intl.Collator(undefined, { numeric: true });
const sortOrders = new Map(); // by table ID

// Returns a number or a string, or null for a missing number.
function getCellValue(cell) {
  if ("number" in cell.dataset) return cell.dataset.number === "" ? null : Number(cell.dataset.number);
  return cell.dataset.text ?? cell.textContent.trim().replace(/\s*\n\s*/g, " ");
}

export function applySorting(root) {
  for (const table of queryAll("table", root).filter((table) => sortOrders.has(table.id))) {
    const { column, sign } = sortOrders.get(table.id);
    queryAll("thead th", table).forEach((header, index) => {
      header.ariaSort = index !== column ? null : sign > 0 ? "ascending" : "descending";
    });
    const rows = [...table.tBodies[0].rows].map((row) => [getCellValue(row.cells[column]), row]);
    rows.sort(([a], [b]) => {
      if (a === null || b === null) return (a === null) - (b === null);
      return sign * (typeof a === "number" ? a - b : collator.compare(a, b));
    });
    table.tBodies[0].replaceChildren(...rows.map(([, row]) => row));
  }
}

delegateEvent("click", "[data-sort]", (button) => {
  const header = button.closest("th");
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  sortOrders.set(button.closest("table").id, { column: header.cellIndex, sign });
  preserveFocus(() => applySorting(button.closest("[data-table]")));
});

function formatCsvField(value) {
  if (typeof value !== "string") return value ?? "";
  const text = /^\s*[=+\-@]/.test(value) ? `'${value}` : value; // a spreadsheet would evaluate it as a formula
  return `"${text.replaceAll('"', '""')}"`;
}

delegateEvent("click", "[data-csv]", (button) => {
  const rows = queryAll("tr", button.closest("[data-table]")).map((row) => [...row.cells].map(getCellValue));
  const hasColumnName = (_, column) => rows[0][column] !== "";
  const lines = rows.map((row) => `${row.filter(hasColumnName).map(formatCsvField).join(",")}\r\n`);
  // Without the byte order mark, Excel does not read it as UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: button.dataset.csv }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
});
