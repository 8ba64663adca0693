/** Draws the charts of a notebook that nbconvert has exported to HTML. The page carries the libraries. */

import { drawChart, Script } from './chart-frame';

async function load(script: Script): Promise<string> {
  const source = document.getElementById(`jupyter-sandbox-${script}`)?.textContent;
  if (!source?.trim()) {
    throw new Error('it is not in this page');
  }
  return source;
}

for (const output of document.querySelectorAll<HTMLElement>('[data-sandbox-chart]')) {
  drawChart(output, output.dataset.sandboxChart ?? '', load);
}
