/** What the host says of one kernel id, kept current: its standing, its trail and its log's verdict. */

import { Signal } from '@lumino/signaling';

import { Api, Standing, Status, Verdict } from './api';
import { messageOf } from './text';
import { Trail } from './trail';

/** Milliseconds between two refreshes. A guest decides how often its kernel goes busy and idle. */
const LEAST_PAUSE = 250;
/** Verifying reads the whole log, so it may take this share of the time at most. */
const VERIFY_SHARE = 1 / 20;
const VERIFY_PAUSE = 5_000;
/** A log that has not grown may still have been edited. */
const VERDICT_LIFE = 60_000;

export class Kernel {
  readonly changed = new Signal<this, void>(this);
  readonly trail: Trail;
  /** Null until the host has answered, and whenever it does not: an old answer is not shown as true. */
  standing: Standing | null = null;
  error: string | null = null;
  verdict: Verdict | null = null;
  verifyError: string | null = null;
  verifying = false;
  refreshed = 0;

  private running: Promise<void> | null = null;
  private again = false;
  private verified = { at: 0, took: 0, seq: 0, live: false };

  constructor(
    readonly api: Api,
    readonly id: string,
  ) {
    this.trail = new Trail(api, id, {}, () => this.changed.emit());
  }

  get status(): Status | null {
    return this.standing?.kind === 'running' ? this.standing.status : null;
  }

  get hasLog(): boolean {
    return this.trail.seq > 0 || this.standing?.kind === 'running' || this.standing?.kind === 'stopped';
  }

  /** Calls that overlap share one further refresh. */
  refresh(): Promise<void> {
    this.again = true;
    this.running ??= (async () => {
      while (this.again) {
        this.again = false;
        await this.ask();
        await new Promise(resolve => setTimeout(resolve, LEAST_PAUSE));
      }
      this.running = null;
    })();
    return this.running;
  }

  async verify(): Promise<void> {
    if (this.verifying) {
      return;
    }
    const began = Date.now();
    const { seq } = this.trail;
    const live = this.status !== null;
    this.verifying = true;
    this.changed.emit();
    try {
      [this.verdict, this.verifyError] = [await this.api.verify(this.id), null];
    } catch (error) {
      [this.verdict, this.verifyError] = [null, messageOf(error)];
    }
    this.verified = { at: Date.now(), took: Date.now() - began, seq, live };
    this.verifying = false;
    this.changed.emit();
  }

  verifyIfDue(): void {
    const { at, took, seq, live } = this.verified;
    const age = Date.now() - at;
    const stale =
      seq !== this.trail.seq || live !== (this.status !== null) || !this.verdict || age > VERDICT_LIFE;
    const read = this.trail.loaded || this.trail.error;
    if (this.hasLog && read && stale && age > Math.max(VERIFY_PAUSE, took / VERIFY_SHARE)) {
      void this.verify();
    }
  }

  private async ask(): Promise<void> {
    if (this.standing?.kind === 'plain' || this.standing?.kind === 'remote') {
      return; // That holds for as long as the id does.
    }
    try {
      [this.standing, this.error] = [await this.api.standing(this.id), null];
    } catch (error) {
      [this.standing, this.error] = [null, messageOf(error)];
    }
    this.refreshed = Date.now();
    this.changed.emit();
    if (this.hasLog && !this.error) {
      await this.trail.catchUp();
    }
  }
}
