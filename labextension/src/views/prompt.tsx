/**
 * Asks whether a held connection may go on. It stands in the tab's header, where no output can draw. Its buttons
 * have no id and no command, so no link or label in an output can press them, and it never takes the focus.
 */

import { type MainAreaWidget, Notification } from '@jupyterlab/apputils';
import { ReactWidget } from '@jupyterlab/ui-components';
import { BoxLayout } from '@lumino/widgets';
import React, { useEffect, useLayoutEffect, useRef, useState } from 'react';

import { inert, messageOf } from '../format';
import { hollowShieldIcon } from '../icons';
import type { KernelModel } from '../kernel-model';
import { Choice, Question, Questions } from '../questions';

/** Milliseconds before a new question takes a click, which may have been meant for what was there before. */
const ARMING = 600;
const PLACES = { loopback: ', on the machine that runs Jupyter', private: ', on a private network' };
const GATEWAY_PLACES = {
  loopback: ', on the gateway’s machine',
  private: ', on the gateway’s private network',
};

interface Props {
  questions: Questions;
  question: Question;
  isRemote: boolean;
  answer: (question: Question, choice: Choice) => Promise<boolean>;
  resize: (height: number) => void;
}

function Asking({ questions, question, isRemote, answer, resize }: Props): React.JSX.Element {
  const [ready, setReady] = useState(false);
  const [, setTicks] = useState(0);
  const box = useRef<HTMLDivElement>(null);
  useEffect(() => {
    const arming = window.setTimeout(() => setReady(true), ARMING);
    const ticking = window.setInterval(() => setTicks(count => count + 1), 1_000);
    return () => (window.clearTimeout(arming), window.clearInterval(ticking));
  }, []);
  useLayoutEffect(() => {
    const observer = new ResizeObserver(() => resize(box.current?.offsetHeight ?? 0));
    observer.observe(box.current as HTMLElement);
    return () => observer.disconnect();
  }, [resize]);

  const { host, port, cell, kind } = question;
  const [rule, more] = [inert(question.rule), questions.open.length - 1];
  const choices: [Choice, string, string][] = [
    ['once', 'Allow once', 'Allow only the connections that are waiting now'],
    ['kernel', 'Allow for this kernel', `Allow ${rule} until this kernel is shut down`],
    ['always', 'Always allow', `Also add ${rule} to allow_hosts in your settings, for every project`],
    ['deny', 'Deny', 'Refuse it, for the rest of this cell'],
  ];
  const press = async (event: React.MouseEvent, choice: Choice) => {
    if (ready && event.nativeEvent.isTrusted) {
      setReady(false);
      setReady(!(await answer(question, choice)));
    }
  };
  return (
    <div ref={box} role="group" aria-label="Connection request">
      <p role="alert">
        <hollowShieldIcon.react tag="span" className="jp-Sandbox-icon" />
        {cell === null ? 'Code in the background' : `Cell ${cell}`} wants to connect to{' '}
        <strong>{`${inert(host.includes(':') ? `[${host}]` : host)}:${port}`}</strong>
        {kind && (isRemote ? GATEWAY_PLACES : PLACES)[kind]}. It could send data there.
      </p>
      <div>
        {choices.map(([choice, label, title]) => (
          <button
            key={choice}
            className={`jp-mod-styled ${choice === 'deny' ? 'jp-mod-reject' : 'jp-mod-accept'}`}
            title={title}
            aria-disabled={!ready}
            onClick={event => void press(event, choice)}
          >
            {label}
          </button>
        ))}
        <span>
          Denied in {questions.secondsLeft(question)} s{more > 0 && ` · ${more} more waiting`}
        </span>
      </div>
    </div>
  );
}

export class Prompt {
  private kernel: KernelModel | null = null;
  private questions: Questions | null = null;
  private widget: ReactWidget | null = null;
  private toast: string | null = null;
  private isRemote = false;

  constructor(private readonly panel: MainAreaWidget) {
    panel.disposed.connect(() => this.follow(null));
  }

  /** A kernel has no status while it restarts. It stays watched, because its next cell may ask at once. */
  follow(kernel: KernelModel | null): void {
    const isWatched = Boolean(kernel && this.questions?.kernel === kernel.id);
    const asks = kernel?.status ? kernel.status.unlisted_hosts === 'ask' : isWatched;
    this.kernel = kernel;
    this.isRemote ||= Boolean(kernel?.gateway); // A kernel has no state after a request that failed.
    if (asks !== Boolean(this.questions) || asks !== isWatched) {
      this.questions?.close();
      this.questions =
        kernel && asks ? new Questions(kernel.api.settings, kernel.id, () => this.show()) : null;
      this.show();
    }
  }

  private show(): void {
    if (!this.questions?.open.length || this.panel.isDisposed) {
      this.widget?.dispose();
      if (this.toast) {
        Notification.dismiss(this.toast);
      }
      this.widget = this.toast = null;
      return;
    }
    if (!this.widget) {
      const render = () => this.render();
      this.widget = new (class extends ReactWidget {
        render = render;
      })();
      this.widget.addClass('jp-Sandbox-prompt');
      this.panel.contentHeader.addWidget(this.widget);
    }
    this.widget.update();
    if (!this.panel.isVisible && !this.toast) {
      const text = `${this.kernel?.name} is waiting for you to allow or deny a connection. Open its tab.`;
      this.toast = Notification.warning(text, { autoClose: false });
    }
  }

  private render(): React.JSX.Element | null {
    const { questions, answer, resize } = this;
    const question = questions?.open[0];
    const { isRemote } = this;
    return question ? (
      <Asking key={question.id} {...{ questions, question, isRemote, answer, resize }} />
    ) : null;
  }

  /** A long name wraps, and is never cut: its end says whose it is. */
  private readonly resize = (height: number): void => {
    if (this.widget && height) {
      this.widget.node.style.minHeight = `${height}px`;
      BoxLayout.setSizeBasis(this.widget, height);
    }
  };

  /** Returns whether the server took the answer. */
  private readonly answer = async (question: Question, choice: Choice): Promise<boolean> => {
    const { kernel } = this;
    try {
      const saved = (await kernel?.api.answer(kernel.id, question.id, choice))?.saved_in;
      if (saved) {
        Notification.success(`Saved in ${inert(saved)}${this.isRemote ? ' on the gateway' : ''}.`, {
          autoClose: 4_000,
        });
      }
    } catch (error) {
      Notification.error(inert(messageOf(error)), { autoClose: 8_000 });
      return false;
    }
    if (this.widget?.node.contains(document.activeElement) || document.activeElement === document.body) {
      this.panel.activate();
    }
    void kernel?.refresh();
    return true;
  };
}
