/** A kernel's open questions about unlisted hosts. While this watches, the sandbox has someone to ask. */

import { URLExt } from '@jupyterlab/coreutils';
import type { ServerConnection } from '@jupyterlab/services';

/** Milliseconds before a lost connection is made again. */
const RETRY = 1_000;

export type Choice = 'once' | 'kernel' | 'always' | 'deny';

export interface Question {
  id: string;
  host: string;
  port: number;
  cell: number | null;
  /** What `kernel` and `always` add to allow_hosts. */
  rule: string;
  kind: 'loopback' | 'private' | null;
  seconds_left: number;
}

export class Questions {
  /** Oldest first. */
  open: Question[] = [];

  private received = 0;
  private socket: WebSocket | null = null;
  private retry = 0;

  constructor(
    private readonly settings: ServerConnection.ISettings,
    readonly kernel: string,
    private readonly changed: () => void,
  ) {
    this.connect();
  }

  secondsLeft(question: Question): number {
    return Math.max(0, Math.floor(question.seconds_left - (performance.now() - this.received) / 1_000));
  }

  close(): void {
    window.clearTimeout(this.retry);
    if (this.socket) {
      this.socket.onclose = this.socket.onmessage = null;
      this.socket.close();
    }
  }

  private connect(): void {
    const { wsUrl, token, appendToken } = this.settings;
    const url = URLExt.join(
      wsUrl,
      'jupyter-sandbox/v1/kernels',
      encodeURIComponent(this.kernel),
      'questions',
    );
    this.socket = new this.settings.WebSocket(
      appendToken && token ? `${url}?token=${encodeURIComponent(token)}` : url,
    );
    this.socket.onmessage = event => this.take(JSON.parse(event.data).questions);
    this.socket.onclose = () => {
      this.take([]);
      this.retry = window.setTimeout(() => this.connect(), RETRY);
    };
  }

  private take(questions: Question[]): void {
    [this.open, this.received] = [questions, performance.now()];
    this.changed();
  }
}
