// Steps through the frames that ringcast recorded from a schedule. It computes nothing of its own.
"use strict";
(() => {
  const root = document.currentScript.parentElement;
  const part = (name) => root.querySelector(`.player-${name}`);
  const { runs, first } = JSON.parse(part("data").textContent);
  const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#333333", "#f0e442"];
  const FRAME_MS = 1400;
  const RADIUS = 15;
  let run = runs[first];
  let step = 0;
  let timer = null;

  function add(parent, tag, attributes = {}, text = "") {
    const child = document.createElementNS(parent.namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
    child.textContent = text;
    return parent.appendChild(child);
  }

  // Ranks stand on a circle, and a switch inside it, towards the ranks that it serves.
  function position(holder) {
    const bearing = (rank) => [Math.sin((2 * Math.PI * rank) / run.ranks), -Math.cos((2 * Math.PI * rank) / run.ranks)];
    if (holder < run.ranks) return bearing(holder).map((share) => 150 + 120 * share);
    if (run.holders[holder] === "fabric") return [150, 150];
    const served = run.frames.flatMap((frame) => frame.arrows).filter((arrow) => arrow.to === holder);
    const pull = served.map((arrow) => bearing(arrow.from)).reduce((a, b) => [a[0] + b[0], a[1] + b[1]], [0, 0]);
    const strength = Math.hypot(...pull);
    if (strength > 0.01) return pull.map((share) => 150 + (60 * share) / strength);
    return [150, 150 + 30 * (holder - run.ranks)];
  }

  // Arrows bend to their left, so that two in opposite directions stay apart.
  function drawArrow(picture, arrow, labelled) {
    const [[x1, y1], [x2, y2]] = [position(arrow.from), position(arrow.to)];
    const length = Math.hypot(x2 - x1, y2 - y1);
    const [dx, dy] = [(x2 - x1) / length, (y2 - y1) / length];
    const off = ([x, y], along, aside) => [x + dx * along + dy * aside, y + dy * along - dx * aside];
    const middle = [(x1 + x2) / 2, (y1 + y2) / 2];
    const d = `M${off([x1, y1], RADIUS + 2, 3)} Q${off(middle, 0, 12)} ${off([x2, y2], -RADIUS - 5, 3)}`;
    add(picture, "path", { d, class: arrow.adds ? "arrow" : "arrow copy", "marker-end": "url(#player-head)" });
    if (labelled && arrow.label.length <= 4) {
      // Outside the circle between neighbours; otherwise near the sender, clear of the ranks passed by.
      const [x, y] = arrow.to === (arrow.from + 1) % run.ranks ? off(middle, 0, 18) : off([x1, y1], length / 4, -8);
      add(picture, "text", { x, y, class: "label" }, arrow.label);
    }
  }

  function drawPicture(frame) {
    const picture = part("picture");
    picture.replaceChildren();
    for (const { from, to } of run.frames.flatMap((each) => each.arrows)) {
      add(picture, "path", { d: `M${position(from)} L${position(to)}`, class: "wire" });
    }
    for (const arrow of frame.arrows) drawArrow(picture, arrow, frame.arrows.length <= run.ranks);
    run.holders.forEach((name, holder) => {
      const [x, y] = position(holder);
      if (holder < run.ranks) {
        add(picture, "circle", { cx: x, cy: y, r: RADIUS, stroke: COLOURS[holder % COLOURS.length] });
      } else {
        add(picture, "rect", { x: x - 24, y: y - 12, width: 48, height: 24, rx: 4 });
      }
      add(picture, "text", { x, y, class: holder < run.ranks ? "" : "label" }, holder < run.ranks ? holder : name.split(" ")[0]);
    });
  }

  function drawHoldings(frame) {
    const table = part("holdings");
    table.replaceChildren();
    const head = add(table, "tr");
    for (const name of ["", ...run.chunks]) add(head, "th", {}, name);
    frame.holdings.forEach((holdings, holder) => {
      const row = add(table, "tr");
      add(row, "th", {}, run.holders[holder]);
      for (const { sources, done, fresh } of holdings) {
        const title = sources.length ? `from rank ${sources.join(" + ")}${done ? ", final" : ""}` : "nothing";
        const cell = add(row, "td", { title, "aria-label": title, class: `${done ? "done" : ""} ${fresh ? "fresh" : ""}` });
        const slots = add(cell, "div");
        for (let rank = 0; rank < run.ranks; rank += 1) {
          const slot = add(slots, "span");
          if (sources.includes(rank)) slot.style.background = COLOURS[rank % COLOURS.length];
        }
        add(cell, "small", {}, done ? "✓" : sources.length > 3 ? `${sources.length} of ${run.ranks}` : sources.join("+"));
      }
    });
  }

  function show(wanted) {
    const last = run.frames.length - 1;
    step = Math.max(0, Math.min(wanted, last));
    if (step === last) pause();
    const frame = run.frames[step];
    part("count").textContent = `Step ${step} of ${last}`;
    part("caption").textContent = frame.caption;
    part("back").setAttribute("aria-disabled", step === 0);
    part("forward").setAttribute("aria-disabled", step === last);
    drawPicture(frame);
    drawHoldings(frame);
  }

  function pause() {
    clearInterval(timer);
    timer = null;
    part("play").textContent = "Play";
  }

  function playOrPause() {
    if (timer !== null) return pause();
    part("play").textContent = "Pause";
    timer = setInterval(() => show(step + 1), FRAME_MS);
    show(step === run.frames.length - 1 ? 0 : step + 1);
  }

  function go(wanted) {
    pause();
    show(wanted);
  }

  runs.forEach((each, value) => add(part("ranks"), "option", { value }, each.ranks));
  part("ranks").value = first;
  part("ranks").addEventListener("change", (event) => {
    run = runs[event.target.value];
    go(0);
  });
  part("back").addEventListener("click", () => go(step - 1));
  part("forward").addEventListener("click", () => go(step + 1));
  part("play").addEventListener("click", playOrPause);
  document.addEventListener("keydown", (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey || event.target.closest("select, .scroll, pre")) return;
    if (root !== (event.target.closest(".player") ?? document.querySelector(".player"))) return;
    const action = { ArrowLeft: () => go(step - 1), ArrowRight: () => go(step + 1), p: playOrPause }[event.key];
    if (action) {
      event.preventDefault();
      action();
    }
  });
  show(0);
})();
