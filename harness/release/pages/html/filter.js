const form = document.querySelector("form");
const runs = [...document.querySelectorAll("#runs > details")];
const texts = runs.map((run) => `${run.id} ${run.firstElementChild.textContent} ${run.dataset.commit}`.toLowerCase());

function filter() {
  const words = form.elements.words.value.toLowerCase().split(/\s+/);
  const { status, backend } = form.elements;
  runs.forEach((run, index) => {
    run.hidden = !(
      words.every((word) => texts[index].includes(word)) &&
      ["", run.dataset.status].includes(status.value) &&
      ["", run.dataset.backend].includes(backend.value)
    );
  });
  form.elements.count.value = `${runs.filter((run) => !run.hidden).length} of ${runs.length}`;
}

function reveal() {
  const run = document.getElementById(decodeURIComponent(location.hash.slice(1)));
  if (!runs.includes(run)) return;
  if (run.hidden) {
    form.reset();
    filter();
  }
  run.open = true;
  run.scrollIntoView();
}

form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
addEventListener("hashchange", reveal);
filter();
reveal();
