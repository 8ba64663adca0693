/** The server's latest answers about one kernel: its state, its audit log, and whether that log verifies. */

import { Signal } from '@lumino/signaling';

import { Api, ResponseError } from './api';
import type { Failure, KernelState, Saved, Status, Verdict } from './api-types';
import { inert, messageOf } from './format';
import { LogCache } from './log-cache';

/** Milliseconds between refreshes. Each status message prompts one, and a guest may send any number. */
const MIN_REFRESH_INTERVAL = 250;
/** Verifying reads the whole log, so it may take this share of the time at most. */
const VERIFY_SHARE = 1 / 20;
const VERIFY_PAUSE = 5_000;
/** Milliseconds after which a log that has not grown is verified again, because it may have been edited. */
const VERDICT_MAX_AGE = 60_000;

export type Activity = 'saving' | 'rewinding' | 'resuming';

export class KernelModel {
  readonly changed = new Signal<this, void>(this);
  readonly cache: LogCache;
  /** This is null before the first answer and after a failed request, so a stale state is never shown. */
  state: KernelState | null = null;
  error: string | null = null;
  /** Whether `error` is the server's report that this kernel's sandbox did not answer it. */
  unresponsive = false;
  verdict: Verdict | null = null;
  verifyError: string | null = null;
  verifying = false;
  refreshed = 0;
  saved: Saved | null = null;
  savedError: string | null = null;
  /** What this page has asked the sandbox to do, and is waiting for. */
  activity: Activity | null = null;
  /** The rules whose removal has been asked for and not yet answered. */
  readonly revoking = new Set<string>();

  private running: Promise<void> | null = null;
  private again = false;
  private loading = Promise.resolve();
  private verified = { at: 0, took: 0, seq: 0, live: false };

  constructor(
    readonly api: Api,
    readonly id: string,
    private readonly nameNow: () => string,
  ) {
    this.cache = new LogCache(api, id, {}, () => this.changed.emit());
  }

  /** The name of the kernel's notebook or console, as text that is safe to show. */
  get name(): string {
    return this.nameNow();
  }

  /** The host and port of the gateway behind which the kernel runs, as text that is safe to show. */
  get gateway(): string | null {
    return this.state && 'gateway' in this.state ? inert(this.state.gateway) : null;
  }

  get failure(): Failure | null {
    return (this.state?.kind === 'stopped' && this.state.failure) || null;
  }

  /** Whether the kernel has no sandbox, and gets none until a person restarts it. */
  get needsRestart(): boolean {
    return this.state?.kind === 'stopped' && (this.state.reason === 'lifetime' || this.failure !== null);
  }

  get logRemoved(): boolean {
    return this.state?.kind === 'running' && Boolean(this.state.log_removed);
  }

  get status(): Status | null {
    return this.state?.kind === 'running' ? this.state.status : null;
  }

  get hasLog(): boolean {
    const kind = this.state?.kind;
    return this.cache.seq > 0 || this.unresponsive || kind === 'running' || kind === 'stopped';
  }

  /** Whether a sandbox runs that can take and restore checkpoints. */
  get hasCheckpoints(): boolean {
    return this.status?.checkpoints === 'auto' || this.status?.checkpoints === 'manual';
  }

  async during<T>(activity: Activity, work: () => Promise<T>): Promise<T> {
    if (this.activity) {
      throw new Error(`The sandbox is still ${this.activity}. Try again when that is over.`);
    }
    this.activity = activity;
    this.changed.emit();
    try {
      return await work();
    } finally {
      await this.catchUp();
      this.activity = null;
      this.changed.emit();
    }
  }

  /** Returns once all has been asked for anew. A `refresh` goes on for as long as others keep calling it. */
  catchUp(): Promise<void> {
    return (this.loading = this.loading.then(() => this.load()));
  }

  /** Calls that overlap share one further refresh. */
  refresh(): Promise<void> {
    this.again = true;
    this.running ??= (async () => {
      while (this.again) {
        this.again = false;
        await this.catchUp();
        await new Promise(resolve => setTimeout(resolve, MIN_REFRESH_INTERVAL));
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
    const { seq } = this.cache;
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
      seq !== this.cache.seq || live !== (this.status !== null) || !this.verdict || age > VERDICT_MAX_AGE;
    const read = this.cache.loaded || this.cache.error;
    const contradicted = this.logRemoved && this.verdict?.status === 'intact';
    if (contradicted || (this.hasLog && read && stale && age > Math.max(VERIFY_PAUSE, took / VERIFY_SHARE))) {
      void this.verify();
    }
  }

  private async load(): Promise<void> {
    if (this.state?.kind === 'plain' || this.state?.kind === 'remote') {
      return; // A kernel keeps its id, and these two kinds never change.
    }
    try {
      [this.state, this.error] = [await this.api.kernelState(this.id), null];
      this.unresponsive = false;
    } catch (error) {
      [this.state, this.error] = [null, messageOf(error)];
      this.unresponsive = error instanceof ResponseError && error.status === 409;
    }
    this.refreshed = Date.now();
    this.changed.emit();
    // The server reads the log from disk, so the log is available while the sandbox does not answer.
    if (this.hasLog && (!this.error || this.unresponsive)) {
      await Promise.all([this.cache.catchUp(), this.unresponsive || this.loadCheckpoints()]);
    }
  }

  private async loadCheckpoints(): Promise<void> {
    try {
      [this.saved, this.savedError] = [await this.api.checkpoints(this.id), null];
    } catch (error) {
      [this.saved, this.savedError] = [null, messageOf(error)];
    }
    this.changed.emit();
  }
}
