/** The renderer of a chart's output. A library is fetched from the Jupyter server when a chart first needs it. */

import { PageConfig, URLExt } from '@jupyterlab/coreutils';
import type { IRenderMime } from '@jupyterlab/rendermime-interfaces';
import { Widget } from '@lumino/widgets';

import { drawChart, Script } from './chart-frame';

export const CHART = 'application/vnd.jupyter-sandbox.chart.v1';

const scripts = new Map<Script, Promise<string>>();

async function download(script: Script): Promise<string> {
  const extensions = PageConfig.getOption('fullLabextensionsUrl');
  const response = await fetch(URLExt.join(extensions, `jupyter-sandbox/static/outputs/${script}.js`));
  if (!response.ok) {
    throw new Error(`status ${response.status}`);
  }
  return response.text();
}

function load(script: Script): Promise<string> {
  const source = scripts.get(script) ?? download(script);
  scripts.set(script, source);
  source.catch(() => scripts.delete(script));
  return source;
}

export class ChartOutput extends Widget implements IRenderMime.IRenderer {
  private shown?: string;
  private remove?: () => void;

  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    const chart = String(model.data[CHART]);
    if (chart !== this.shown) {
      this.shown = chart;
      this.remove?.();
      this.remove = drawChart(this.node, chart, load);
    }
  }

  dispose(): void {
    this.remove?.();
    super.dispose();
  }
}
