/** The renderers of the output types that only the channels gate writes. */

import type { IRenderMime } from '@jupyterlab/rendermime-interfaces';

import { CELL_TEXT, CellTextOutput } from './cell-text';
import { CHART, ChartOutput } from './chart';

// `safe` lets a renderer draw in a notebook that is not trusted, so each takes its value for hostile.
function renderer(name: string, mime: string, create: () => IRenderMime.IRenderer): IRenderMime.IExtension {
  const rendererFactory = { safe: true, mimeTypes: [mime], createRenderer: create };
  return { id: `jupyter-sandbox:${name}`, rendererFactory, rank: 0, dataType: 'string' };
}

export default [
  renderer('chart', CHART, () => new ChartOutput()),
  renderer('cell-text', CELL_TEXT, () => new CellTextOutput()),
];
