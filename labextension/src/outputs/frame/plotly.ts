/** Draws a plotly figure. The build puts plotly's strict bundle, which needs no `eval`, before this. */

import { offer } from './page';

interface Figure {
  data: { type?: string }[];
  layout: { height?: number };
  frames: unknown[];
  config: {
    toImageButtonOptions?: { filename?: string };
    modeBarButtonsToRemove?: string[];
    modeBarButtonsToAdd?: string[];
  };
}
declare const Plotly: {
  newPlot(root: HTMLElement, figure: object): Promise<unknown>;
  toImage(root: HTMLElement, options: object): Promise<string>;
  Icons: { camera: unknown };
  version: string;
};
/** The build defines this: the outlines of countries by scope, which plotly would otherwise fetch. */
declare const OUTLINES: Record<string, unknown>;

const DEFAULT_HEIGHT = 450;

const topojson = new Proxy(OUTLINES, {
  get: (outlines, name) => outlines[String(name).replace(/_\d+m$/, '')] ?? outlines.world,
});
Object.assign(window, { PlotlyGeoAssets: { topojson } });

offer(async ({ spec }, { root, note, save }) => {
  const figure = spec as unknown as Figure;
  const { toImageButtonOptions: picture = {}, modeBarButtonsToRemove: removed = [] } = figure.config;
  const camera = {
    name: 'savePicture',
    title: 'Download plot as a PNG',
    icon: Plotly.Icons.camera,
    async click() {
      try {
        const options = { width: null, height: null, ...picture, format: 'png' };
        save(await Plotly.toImage(root, options), picture.filename ?? 'newplot');
      } catch (error) {
        note(`No picture was made: ${error}`);
      }
    },
  };
  const added = figure.config.modeBarButtonsToAdd ?? [];
  const config = {
    responsive: true,
    ...figure.config,
    displaylogo: false,
    showSendToCloud: false,
    modeBarButtonsToRemove: [...removed, 'toImage'],
    modeBarButtonsToAdd: removed.some(name => /^toimage$/i.test(name)) ? added : [...added, camera],
  };
  root.style.height = `${figure.layout.height ?? DEFAULT_HEIGHT}px`;
  const asked = figure.data.map(trace => trace.type ?? 'scatter');
  await Plotly.newPlot(root, { ...figure, config });
  // plotly draws a type that it does not know as an empty scatter plot.
  const drawn = (root as unknown as { _fullData: { type: string }[] })._fullData;
  for (const type of asked.filter((type, index) => type !== drawn[index]?.type)) {
    note(`The extension's plotly.js ${Plotly.version} cannot draw a trace of type "${type}".`);
  }
});
