/** What the page and a chart's frame say to each other. */

/** The first and only message to the frame. */
export interface Order {
  /** The source of the script that draws. */
  script: string;
  /** The output's value: a `Chart` as JSON. */
  chart: string;
}

export interface Chart {
  library: 'plotly' | 'vegalite' | 'vega';
  spec: Record<string, unknown>;
}

/** From the frame: the height that the chart needs, or a picture that the user asked to save. */
export type Request = { height: number } | { png: string; name: string };
