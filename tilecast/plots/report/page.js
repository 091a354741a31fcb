// Ranks the GPUs again when a price changes, by the rules of `tilecast compare`.
// A GPU's best set-up does not depend on its price, so only the order and the costs change.
"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const inputs = all(".prices input");
const costRows = all("#cost tbody tr");
const choices = all("#ranking tbody tr").map((row, i) => (
  { ...JSON.parse(row.dataset.choice), row, costRow: costRows[i], input: inputs[i] }
));

function dollars(amount) {
  if (!amount) return "–";
  const cents = { minimumFractionDigits: 2, maximumFractionDigits: 2 };
  return "$" + (amount >= 0.1 ? amount.toLocaleString("en-US", cents) : amount.toPrecision(3));
}

function fill(root, texts) {
  for (const slot of all("[data-slot]", root)) slot.textContent = texts[slot.dataset.slot];
}

function update() {
  for (const choice of choices) {
    choice.price = Math.max(0, choice.input.valueAsNumber || 0);
    choice.cost = (1e6 * choice.price) / (3600 * choice.tokens);
    choice.input.ariaInvalid = !choice.price && (choice.input.value !== "" || choice.input.validity.badInput);
  }
  const byCost = choices.every((choice) => choice.price);
  const merit = (choice) => choice.tokens / (byCost ? choice.price : 1);
  const passing = choices.filter((choice) => choice.meets).sort((a, b) => merit(b) - merit(a));
  const ranked = [...passing, ...choices.filter((choice) => !choice.meets)];
  const [first, rival] = [ranked[0], passing[1]];
  const dearest = Math.max(...choices.map((choice) => choice.cost * choice.high));

  for (const choice of ranked) {
    const { cost, low, high, row, costRow } = choice;
    const contested = byCost && rival && choice.meets;
    const texts = {
      cost: dollars(cost),
      range: cost ? `${dollars(cost * low)} to ${dollars(cost * high)}` : "–",
      hourly: dollars(choice.price * choice.gpusNeeded),
      breakEven: dollars(contested && choice.tokens / merit(choice === first ? rival : first)),
    };
    for (const line of [row, costRow]) {
      fill(line, texts);
      line.parentNode.append(line);
    }
    for (const [end, factor] of Object.entries({ likely: 1, low, high })) {
      costRow.querySelector(".chart div").style.setProperty(`--${end}`, (cost * factor) / (dearest || 1));
    }
  }

  fill(document.getElementById("recommendation"), {
    ...first,
    cost: dollars(first.cost),
    unit: byCost ? "dollar" : "GPU",
    rival: rival?.name,
    ratio: rival && (merit(first) / merit(rival)).toFixed(2),
    basis: rival ? `${first.basis}\n${rival.basis}` : first.basis,
  });
  const close = rival && merit(first) / first.high < merit(rival) / rival.low;
  const edited = inputs.some((input) => input.value !== input.defaultValue);
  const holds = {
    close, clear: !close, byCost, byRate: !byCost, edited,
    priced: first.price, somePriced: dearest, nonePriced: !dearest,
  };
  for (const element of all("[data-when]")) element.hidden = !holds[element.dataset.when];
}

for (const input of inputs) {
  input.addEventListener("input", update);
  input.addEventListener("change", update);
}
