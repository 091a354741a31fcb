// Ranks the GPUs again when a price changes, by the rules of `tilecast compare`.
// A GPU's best set-up does not depend on its price, so only the order, the costs and the odds change.
"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const rules = JSON.parse(document.getElementById("ranking").dataset.rules);
const inputs = all(".prices input");
const choices = all("#ranking tbody tr").map((row, rank) => (
  { ...JSON.parse(row.dataset.choice), rank, input: inputs[rank], parts: all(`[data-rank="${rank}"]`) }
));

// A point or a comma marks the decimals, whatever the locale. 1,250 could be read both ways, so it is no price.
function priceOf(text) {
  const number = text.trim().replace(/^\$\s*/, "");
  const sound = /^(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d\d?)?$/.test(number) && !/^[1-9]\d{0,2},\d{3}$/.test(number);
  return sound ? Number(number.replace(",", ".")) : 0;
}

function dollars(amount) {
  if (!amount) return "–";
  const digits = amount >= 1000 ? 0 : 2;
  const form = { minimumFractionDigits: digits, maximumFractionDigits: digits, roundingMode: "halfEven" };
  return "$" + (amount >= 0.1 ? amount.toLocaleString("en-US", form) : amount.toPrecision(3));
}

// As serving/confidence.py.
function winProbabilities(passing, merit) {
  const weights = passing.map((own) => {
    let weight = 0;
    for (let k = 0.5; k < rules.samples; k++) {
      const drawn = Math.log(merit(own)) + own.spread * Math.log(k / (rules.samples - k));
      const beats = (rival) => (rival === own ? 1 : 1 + Math.tanh((drawn - Math.log(merit(rival))) / (2 * rival.spread)));
      weight += passing.reduce((product, rival) => product * beats(rival), 1);
    }
    return weight;
  });
  return weights.map((weight) => weight / weights.reduce((sum, one) => sum + one));
}

const chance = (odds) => (odds > 0.99 ? "over 99%" : odds < 0.01 ? "under 1%" : `${Math.round(100 * odds)}%`);
const listed = (names) => new Intl.ListFormat("en-GB").format(names);
const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);

function fill(root, texts) {
  for (const slot of all("[data-slot]", root)) slot.textContent = texts[slot.dataset.slot];
}

// A row of a bar chart is one step of its evenly spaced names from the next.
function moveBars(ranked) {
  for (const svg of all("svg")) {
    const [first, second] = [0, 1].map((rank) => svg.querySelector(`[id$="-row${rank}-name"]`));
    const step = second ? second.getBBox().y - first.getBBox().y : 0;
    ranked.forEach(({ rank }, place) => {
      for (const part of all(`[id*="-row${rank}-"]`, svg)) part.setAttribute("transform", `translate(0 ${step * (place - rank)})`);
    });
  }
}

function update() {
  for (const choice of choices) {
    choice.price = priceOf(choice.input.value);
    const invalid = !choice.price && choice.input.value.trim() !== "";
    choice.input.ariaInvalid = invalid;
    choice.input.closest("label").querySelector("small").hidden = !invalid;
  }
  const byCost = choices.every((choice) => choice.price);
  const merit = (choice) => choice.worth / (byCost ? choice.price : 1);
  const passing = choices.filter((choice) => choice.meets).sort((a, b) => merit(b) - merit(a) || b.headroom - a.headroom);
  const ranked = [...passing, ...choices.filter((choice) => !choice.meets)];
  const [first, rival] = [ranked[0], passing[1]];
  const odds = winProbabilities(passing, merit);
  const dearest = Math.max(...choices.map((choice) => choice.price * choice.ranked * choice.high));

  ranked.forEach((choice, place) => {
    const { price, low, high, meets } = choice;
    const likely = price * choice.ranked;
    Object.assign(choice.texts, {
      cost: dollars(price * choice.cost),
      request: dollars(price * choice.request),
      hourly: dollars(price * choice.hourly),
      monthly: dollars(price * choice.hourly * rules.monthHours),
      range: likely ? `${dollars(likely * low)} to ${dollars(likely * high)}` : "–",
      breakEven: dollars(byCost && rival && meets && choice.worth / merit(place ? first : rival)),
      chance: meets ? chance(odds[place]) : "–",
    });
    for (const part of choice.parts) {
      fill(part, choice.texts);
      part.parentNode.append(part);
      for (const [end, factor] of Object.entries({ likely: 1, low, high })) {
        part.querySelector(".chart div")?.style.setProperty(`--${end}`, (likely * factor) / (dearest || 1));
      }
    }
  });
  moveBars(ranked);

  const card = document.getElementById("recommendation");
  card.style.setProperty("--gpu", first.colour);
  fill(card, {
    ...first.texts,
    rival: rival?.texts.name,
    ratio: rival && (merit(first) / merit(rival)).toFixed(2),
    basis: first.texts.basis + (rival ? `\n${rival.texts.basis}` : ""),
    unpriced: listed(ranked.filter((choice) => !choice.price).map((choice) => choice.texts.name)),
  });
  const prices = new Map(choices.map(({ key, price }) => [key, price]));
  const flag = [...prices].filter(([, price]) => price).map((pair) => pair.join("=")).join(",");
  for (const command of all("#reproduce")) fill(command, { prices: flag && ` --price ${quoted(flag)}` });
  const edited = inputs.some((input) => input.value !== input.defaultValue);
  const holds = {
    close: odds[0] < rules.sure, byCost, byRate: !byCost, edited, unedited: !edited,
    priced: first.price, somePriced: dearest, nonePriced: !dearest,
    unsayable: choices.some(({ key, price }) => prices.get(key) !== price),
  };
  for (const element of all("[data-when]")) element.hidden = !holds[element.dataset.when];
}

for (const input of inputs) input.addEventListener("input", update);
