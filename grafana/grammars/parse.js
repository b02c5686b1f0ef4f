// Reads [[language, query], ...] as JSON. Writes, for each query, the offsets of its syntax errors and the
// names of the labels or attributes that it uses.
import { readFileSync } from "node:fs";
import { parser as loki } from "@grafana/lezer-logql";
import { parser as tempo } from "@grafana/lezer-traceql";

const parsers = { loki, tempo };
const nameNodes = { loki: "Identifier", tempo: "AttributeField" };

const results = JSON.parse(readFileSync(0, "utf8")).map(([language, query]) => {
  const errors = [];
  const names = [];
  parsers[language].parse(query).iterate({
    enter(node) {
      if (node.type.isError) errors.push(node.from);
      if (node.name === nameNodes[language]) names.push(query.slice(node.from, node.to));
    },
  });
  return { errors, names };
});
console.log(JSON.stringify(results));
