/** The server's latest list of audit logs. */

import type { Api } from './api';
import type { Log } from './api-types';
import { messageOf } from './format';

const PAUSE = 2_000; // Milliseconds between two requests, at least.
/** Listing opens every log, so it may take this share of the time at most. */
const SHARE = 1 / 20;

export class LogList {
  answer: { logs: Log[]; more: boolean } | null = null;
  error: string | null = null;

  private due = 0;
  private loading = false;

  constructor(
    private readonly api: Api,
    private readonly changed: () => void,
  ) {}

  async refresh(now = false): Promise<void> {
    const began = Date.now();
    if (this.loading || (!now && began < this.due)) {
      return;
    }
    this.loading = true;
    try {
      [this.answer, this.error] = [await this.api.logs(), null];
    } catch (error) {
      [this.answer, this.error] = [null, messageOf(error)];
    }
    this.loading = false;
    this.due = Date.now() + Math.max(PAUSE, (Date.now() - began) / SHARE);
    this.changed();
  }
}
